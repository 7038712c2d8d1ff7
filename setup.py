"""The wheel is pure Python. It ships csrc/ inside the package, to be built against the user's own torch."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["torch_bufops*"]), "torch_bufops.csrc"],
    package_dir={"torch_bufops.csrc": "csrc"},
    package_data={"torch_bufops": ["py.typed"], "torch_bufops.csrc": ["*.cpp", "*.h"]},
)
