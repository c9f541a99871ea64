"""`python -m nbrf_jax` runs the `nbrf` command."""

from nbrf_jax.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
