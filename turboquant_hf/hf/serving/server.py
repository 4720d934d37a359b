"""transformers' OpenAI-compatible server, on enabled models."""

from typing import Any

import typer
from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader

from turboquant_hf.hf.enabling import enable
from turboquant_hf.recipe import Recipe


class _Loader(ModelLoader):
    """It is pickled, recipe and all, to the process that holds the model."""

    def __init__(self, loader: ModelLoader, recipe: Recipe) -> None:
        self.__dict__.update(vars(loader), recipe=recipe)

    def load_model_and_processor(self, *args: Any, **kwargs: Any) -> Any:
        model, processor = super().load_model_and_processor(*args, **kwargs)
        enable(model, self.recipe)
        return model, processor


class _Serve(Serve):
    """`Serve.__init__` makes its loader and runs at once, so the loader is replaced as it is assigned."""

    def __init__(self, recipe: Recipe, **options: Any) -> None:
        self.recipe = recipe
        super().__init__(**options)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _Loader(value, self.recipe) if name == "loader" else value)


def serve(recipe: Recipe, arguments: list[str]) -> None:
    """`arguments` are those of `transformers serve`."""
    app = typer.Typer(add_completion=False)
    app.command()(Serve)
    command = typer.main.get_command(app)
    command.callback = lambda **options: _Serve(recipe, **options)
    command(arguments, "turboquant-hf serve [--recipe RECIPE]")
