"""Every refusal that users can meet. A message names the cause and the mend."""


class Error(Exception):
    """Base class of everything that onnx_exec raises on purpose."""


class ModelError(Error):
    """The model cannot be read, or contradicts itself."""


class UnsupportedError(ModelError):
    """The model is valid, but uses operators or an opset that we do not know."""


class InputError(Error):
    """A feed, a file of inputs or an option is not what the model or the call takes."""


class LimitError(Error):
    """The work is larger than a stated limit, or than the machine can hold."""


class DeviceError(Error):
    """A device is missing, or cannot do what was asked of it."""


class BuildError(DeviceError):
    """The driver refused a generated kernel."""


class NumericError(Error):
    """A step produced NaN or infinity while the session was asked to watch for that."""


class ConversionError(Error):
    """A conversion cannot be made, or its result failed the check."""
