"""Progressive resizing: ``sizes=`` shares the epochs evenly among several sizes of input."""

from train.config.settings import Recipe
from zoo import Model, ZooError
from zoo.card import ImageShape, MeanImage
from zoo.data.samples import Dataset
from zoo.graph.structure import Structure


def check_sizes(model: Model, recipe: Recipe, data: Dataset) -> None:
    if not recipe.sizes:
        return
    if data.preprocessed or isinstance(model.preprocess.mean, MeanImage):
        what = "Float images are" if data.preprocessed else "The model's mean image is"
        raise ZooError(f"{what} of one size. Leave sizes out.")
    structure = Structure(model.symbol, model.input_shape)
    unfit = [size for size in recipe.sizes if not structure.takes(shape_of_height(size, model.input_shape))]
    if unfit:
        raise ZooError(
            f"{model.name} cannot take {', '.join(map(str, unfit))} px with the weights that it has for "
            f"{model.input_shape[1]}. sizes needs a convolutional net that ends in a global pool, with no "
            "image size built into a reshape or a division, and no size too small for it. "
            "Choose other sizes, or leave them out."
        )


def describe_sizes(recipe: Recipe, own: ImageShape) -> str:
    heights = [recipe.height_in(epoch) for epoch in range(recipe.epochs)]
    starts = [epoch for epoch, height in enumerate(heights) if not epoch or height != heights[epoch - 1]]
    stages = ", ".join(f"{heights[epoch]} px from epoch {epoch + 1}" for epoch in starts)
    return f"{stages}; validation at {own[1]} px"


def shape_of_height(height: int, own: ImageShape) -> ImageShape:
    return own[0], height, max(1, round(height * own[2] / own[1]))
