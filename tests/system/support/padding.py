"""Rows of tokens with each kind of mask that attention takes in its own way."""

import torch

ROWS, LENGTH = 6, 12
KINDS = (
    "ones",
    "right",
    "left",
    "holes",
    "target_in_padding",
    "documents",
    "padded_documents",
    "documents_and_holes",
)


def rows_of(kind):
    generator = torch.Generator().manual_seed(len(kind))
    ids = torch.randint(101, (ROWS, LENGTH), generator=generator)
    mask = torch.ones_like(ids)
    if kind in ("right", "target_in_padding", "padded_documents"):
        mask[0, 3:] = mask[2, 11:] = mask[3, :] = 0
    if kind in ("left", "padded_documents"):
        mask[0, :1] = mask[1, :7] = mask[5, :11] = 0
    if kind.endswith("holes"):
        mask[1, 4:6] = mask[4, 1] = 0
    labels = ids.clone() if kind == "target_in_padding" else ids.masked_fill(mask == 0, -100)
    data = {"input_ids": ids, "labels": labels}
    if kind != "documents":
        data["attention_mask"] = mask
    if "documents" in kind:
        places = torch.arange(LENGTH)
        begins = (torch.rand(ids.shape, generator=generator) < 0.3) & (mask == 1)
        data["position_ids"] = places - (places * begins).cummax(1).values
    return data
