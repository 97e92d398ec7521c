"""Configs that an earlier release wrote out."""

from ...utils.config_files import Values


def upgraded(values: Values) -> Values:
    """Give each key that a stored config lacks the value that it had when the run was made."""
    if not {"continues", "checkpoint_seconds"} <= values.keys() or "timm_input_size" in values:
        return values
    had: Values = {"timm_resize": "bilinear", "pretrained_hash": None, "bf16_inference": False}
    if "split_seed" in values:  # the user's own images
        had |= {"pixel_range": None, "copies": "anywhere"}
    if "split_seed" in values and "stream" in values:  # in a folder
        had |= {"background": "black", "layout": "folders"}
    if values["continues"] and values.get("model_name") == "coil":  # It got no other old images.
        values = values | {"centres_from_exemplars": True}
    if values["continues"] and values.get("model_name") == "ease":
        values = values | {"use_old_data": False}
    return values | {key: value for key, value in had.items() if key not in values}
