"""Check that the source runs from a checkout on a GPU image's Python 3.12 and JAX 0.11.2.

python .ci/gpu_image.py requirements    # Prints the dependencies, with that version of JAX.
python .ci/gpu_image.py                 # Imports every module and trains a small ensemble.
"""

import pkgutil
import re
import sys
import tempfile
import tomllib
from importlib import import_module
from pathlib import Path

JAX_VERSION = "0.11.2"


def print_requirements() -> None:
    project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
    names = [re.split(r"[<>=!]", requirement)[0] for requirement in project["dependencies"]]
    print(*names, f"jax=={JAX_VERSION}", sep="\n")


def train_ensemble() -> None:
    import jax

    import rpl_jax

    assert (sys.version_info[:2], jax.__version__) == ((3, 12), JAX_VERSION)
    for module in pkgutil.walk_packages(rpl_jax.__path__, "rpl_jax."):
        if module.name != "rpl_jax.__main__":
            import_module(module.name)
    targets, negatives, test = rpl_jax.demo_splits()[0]
    recipe = rpl_jax.recipes.Paper(epochs=10)
    with tempfile.TemporaryDirectory() as directory:
        model = rpl_jax.enroll(targets, negatives, recipe=recipe, seeds=3, folder=directory)
        assert len(list(Path(directory).glob("seed-*"))) == 3
    accuracy = model.evaluate(test).accuracy
    print(f"Python 3.12 with JAX {JAX_VERSION}: 3 seeds have an accuracy of {accuracy:.1%}")
    assert accuracy > 0.8


if __name__ == "__main__":
    if sys.argv[1:] == ["requirements"]:
        print_requirements()
    else:
        train_ensemble()
