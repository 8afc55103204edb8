from ..models.errors import ImageError, ModelError
USER_ERRORS = (ModelError, ImageError)
