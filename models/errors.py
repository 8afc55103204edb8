"""What a user can get wrong about a model or an image. Each message names the cause and the remedy."""


class ModelError(Exception):
    """A model, its card or its data cannot be used as given."""


class ImageError(Exception):
    """An image cannot be decoded."""


class UnsupportedImageError(ImageError):
    """The bytes are in no format that we read."""


class OversizedImageError(ImageError):
    """The image has more pixels than the limit."""
