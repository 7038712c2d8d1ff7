"""A small typed IR for what follows a matmul: built from ATen, printed, parsed, and emitted as Gluon."""
