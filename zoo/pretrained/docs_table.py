"""``make docs``: prints docs/weights.md from the catalog."""

from zoo.pretrained.catalog import Weights, catalog

_HEAD = """# The catalog

`make docs` writes this page from `zoo/pretrained/weights.csv`. [Pretrained weights](pretrained.md) explains
how to use them. A model's first row is its default.

Top-1 and top-5 are **the publisher's figures**, in percent of ImageNet's validation set; none was measured
here. They are blank where the publisher ties no figure to that file.

**Checked** says what loading has been tested with:

- *real file*: the published file, against the publisher's own outputs.
- *random weights*: the publisher's own class with random weights, saved in the publisher's format and
  served from loopback. The real file has not been downloaded, and its size is worked out from its arrays.

| Model | Tag | Publisher | Licence | MB | Input | Top-1 | Top-5 | Hash | Checked |
|---|---|---|---|--:|--:|--:|--:|---|---|
"""


def page() -> str:
    return _HEAD + "".join(f"| {' | '.join(_cells(weights))} |\n" for weights in catalog().values())


def _cells(weights: Weights) -> list[str]:
    return [
        f"`{weights.model}`",
        f"`{weights.tag}`",
        weights.publisher,
        weights.licence,
        f"{weights.bytes / 1e6:.1f}",
        str(weights.input_shape[1]),
        *(f"{score:.2f}" if score else "" for score in (weights.top1, weights.top5)),
        weights.hash[:8] or "none published",
        "**real file**" if weights.checked_with_real_file else "random weights",
    ]


if __name__ == "__main__":
    print(page(), end="")
