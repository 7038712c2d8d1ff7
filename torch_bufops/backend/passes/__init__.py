"""One rewrite to a module or folder. `backend/pipeline.py` lists them in order."""
