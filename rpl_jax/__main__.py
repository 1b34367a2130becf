"""The entry point of `python -m rpl_jax`, which is equivalent to the `rpl` command."""

from rpl_jax.cli.main import run

if __name__ == "__main__":
    run()
