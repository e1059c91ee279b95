"""The part of onnxruntime's C interface that the provider uses, and nothing of what it does with it.

onnxruntime hands out its functions as tables of pointers that only ever grow, so a function is
known by its position. cffi serves rather than ctypes because it can say what a callback returns
when Python raises: Ctrl-C can strike before a callback's first line, where no `try` catches it.
"""

import ctypes
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import cffi

from onnx_exec.errors import Error, InputError

API_VERSION = 24

# A pointer to one of onnxruntime's objects.
type Handle = Any

ffi = cffi.FFI()
ffi.cdef("""
    typedef void *Handle;
    // On the path of every call, a pointer or a count is an integer, which is cheaper to pass.
    typedef uintptr_t Word;
    typedef intptr_t Status;
    typedef const char *Text;

    typedef struct {
        void **(*GetApi)(uint32_t version);
    } ApiBase;

    typedef struct {
        uint32_t version;
        Status (*CreateState)(Handle self, Handle context, Handle *state);
        Status (*Compute)(Word self, Word state, Word context);
        void (*ReleaseState)(Handle self, Handle state);
    } ComputeInfo;

    typedef struct {
        uint32_t version;
        Text (*GetName)(Handle self);
        Status (*GetCapability)(Handle self, Handle graph, Handle support);
        Status (*Compile)(Handle self, Handle *graphs, Handle *fused, size_t n, Handle *infos, Handle);
        void (*ReleaseNodeComputeInfos)(Handle self, Handle *infos, size_t n);
        void *optional[64];
    } Provider;

    typedef struct {
        uint32_t version;
        Text (*GetName)(Handle self);
        Text (*GetVendor)(Handle self);
        Status (*GetSupportedDevices)(Handle self, Handle *found, size_t n, Handle *ours, size_t, size_t *);
        Status (*CreateEp)(Handle self, Handle, Handle, size_t, Handle options, Handle logger, Handle *ep);
        void (*ReleaseEp)(Handle self, Handle ep);
        uint32_t (*GetVendorId)(Handle self);
        Text (*GetVersion)(Handle self);
        void *optional_before[3];
        Status (*CreateDataTransfer)(Handle self, Handle *transfer);
        bool (*IsStreamAware)(Handle self);
        void *optional[64];
    } Factory;

    typedef struct {
        Status (*CreateEpFactories)(Text, ApiBase *, Handle logger, Handle *factories, size_t, size_t *n);
        Status (*ReleaseEpFactory)(Handle factory);
    } Exports;

    typedef struct {
        uint32_t version;
        bool drop_constant_initializers;
    } FusionOptions;

    int sched_yield(void);
""")

# Name: position in the table, argument types, and the result type. Without that, it is a status,
# which becomes an exception.
_CORE: dict[str, tuple[Any, ...]] = {
    "CreateStatus": (0, "int, Text", "Status"),
    "GetErrorMessage": (2, "Status", "Text"),
    "GetTensorMutableData": (51, "Word, Word *", "Status"),
    "CastTypeInfoToTensorInfo": (55, "Handle, Handle *"),
    "GetOnnxTypeFromTypeInfo": (56, "Handle, int *"),
    "GetTensorElementType": (60, "Handle, int *"),
    "GetDimensionsCount": (61, "Handle, size_t *"),
    "GetDimensions": (62, "Handle, int64_t *, size_t"),
    "KernelContext_GetInput": (90, "Word, size_t, Word *", "Status"),
    "KernelContext_GetOutput": (91, "Word, size_t, int64_t *, size_t, Word *", "Status"),
    "ReleaseStatus": (93, "Status", "void"),
    "ReleaseValue": (96, "Handle", "void"),
    "GetStringTensorElementLength": (127, "Handle, size_t, size_t *"),
    "GetStringTensorElement": (128, "Handle, size_t, size_t, void *"),
    "ReadOpAttr": (272, "Handle, int, void *, size_t, size_t *", "Status"),
    "GetValueInfoName": (289, "Handle, Text *"),
    "GetValueInfoTypeInfo": (290, "Handle, Handle *"),
    "GetKeyValuePairs": (298, "Handle, Text **, Text **, size_t *", "void"),
    "ReleaseKeyValuePairs": (300, "Handle", "void"),
    "HardwareDevice_Type": (307, "Handle", "int"),
    "GetEpApi": (317, "void", "void **"),
    "GetTensorSizeInBytes": (318, "Handle, size_t *"),
    "ValueInfo_GetInitializerValue": (326, "Handle, Handle *"),
    "ValueInfo_IsConstantInitializer": (331, "Handle, bool *"),
    "Graph_GetNumOperatorSets": (336, "Handle, size_t *"),
    "Graph_GetOperatorSets": (337, "Handle, Text *, int64_t *, size_t"),
    "Graph_GetNumInputs": (338, "Handle, size_t *"),
    "Graph_GetInputs": (339, "Handle, Handle *, size_t"),
    "Graph_GetNumOutputs": (340, "Handle, size_t *"),
    "Graph_GetOutputs": (341, "Handle, Handle *, size_t"),
    "Graph_GetNumInitializers": (342, "Handle, size_t *"),
    "Graph_GetInitializers": (343, "Handle, Handle *, size_t"),
    "Graph_GetNumNodes": (344, "Handle, size_t *"),
    "Graph_GetNodes": (345, "Handle, Handle *, size_t"),
    "Graph_GetParentNode": (346, "Handle, Handle *"),
    "Node_GetName": (349, "Handle, Text *"),
    "Node_GetOperatorType": (350, "Handle, Text *"),
    "Node_GetDomain": (351, "Handle, Text *"),
    "Node_GetNumInputs": (353, "Handle, size_t *"),
    "Node_GetInputs": (354, "Handle, Handle *, size_t"),
    "Node_GetNumOutputs": (355, "Handle, size_t *"),
    "Node_GetOutputs": (356, "Handle, Handle *, size_t"),
    "Node_GetNumImplicitInputs": (357, "Handle, size_t *"),
    "Node_GetImplicitInputs": (358, "Handle, Handle *, size_t"),
    "Node_GetNumAttributes": (359, "Handle, size_t *"),
    "Node_GetAttributes": (360, "Handle, Handle *, size_t"),
    "OpAttr_GetTensorAttributeAsOrtValue": (362, "Handle, Handle *"),
    "OpAttr_GetType": (363, "Handle, int *"),
    "OpAttr_GetName": (364, "Handle, Text *"),
    "Node_GetNumSubgraphs": (365, "Handle, size_t *"),
    "Node_GetSubgraphs": (366, "Handle, Handle *, size_t, Text *"),
    "Node_GetEpName": (368, "Handle, Text *"),
    "GetTensorData": (378, "Word, Word *", "Status"),
    "GetSessionOptionsConfigEntries": (379, "Handle, Handle *"),
    "TensorTypeAndShape_HasShape": (390, "Handle", "bool"),
    "GetTensorElementTypeAndShapeDataReference": (414, "Word, int *, int64_t **, Word *", "Status"),
}
_FOR_PROVIDERS: dict[str, tuple[Any, ...]] = {
    "CreateEpDevice": (0, "Handle, Handle, Handle, Handle, Handle *"),
    "AddNodesToFuse": (2, "Handle, Handle *, size_t, FusionOptions *"),
}
OK = 0
_FAIL, _INVALID_ARGUMENT = 1, 2
_RETURNS_ZERO = ffi.dlopen(None).sched_yield

# The functions above, once onnxruntime has called `connect`.
api = SimpleNamespace()


def connect(base: Handle) -> None:
    """Fill `api` from the tables that onnxruntime offers."""
    core = base.GetApi(API_VERSION)
    vars(api).update({name: _bind(core, *entry) for name, entry in _CORE.items()})
    vars(api).update({name: _bind(api.GetEpApi(), *entry) for name, entry in _FOR_PROVIDERS.items()})


def _bind(table: Handle, position: int, arguments: str, result: str | None = None) -> Callable[..., Any]:
    function = ffi.cast(f"{result or 'Status'} (*)({arguments})", table[position])

    def checked(*values: Any) -> None:
        if status := function(*values):
            raise failure(status)

    return function if result else checked


def failure(status: int) -> Error:
    """Consume a status that onnxruntime returned."""
    message = text(api.GetErrorMessage(status))
    api.ReleaseStatus(status)
    return Error(f"onnxruntime refused a call: {message}")


def text(pointer: Any) -> str:
    return ffi.string(pointer).decode() if pointer else ""


def query(function: Callable[..., None], handle: Handle, result: str = "Handle") -> Any:
    """Call a function that writes one value of C type `result` to its last argument."""
    out = ffi.new(f"{result} *")
    function(handle, out)
    return text(out[0]) if result == "Text" else out[0]


def query_list(count: Callable[..., None], fill: Callable[..., None], handle: Handle) -> list[Handle]:
    """Call a pair of functions of which one gives a length, and the other fills an array of handles."""
    length = query(count, handle, "size_t")
    items = ffi.new("Handle[]", length)
    fill(handle, items, length)
    return list(items)


def session_config(options: Handle) -> dict[str, str]:
    """The configuration entries of onnxruntime's session options."""
    pairs = ffi.gc(query(api.GetSessionOptionsConfigEntries, options), api.ReleaseKeyValuePairs)
    keys, values, count = ffi.new("Text **"), ffi.new("Text **"), ffi.new("size_t *")
    api.GetKeyValuePairs(pairs, keys, values, count)
    return {text(keys[0][index]): text(values[0][index]) for index in range(count[0])}


def callback(table: Any, name: str, function: Callable[..., Any]) -> Any:
    """Point a slot of one of our tables at `function`. The result must outlive the slot's use.

    Where the slot returns a status, the function returns `OK`, and what it raises becomes the status.
    """
    signature = ffi.typeof(getattr(table, name))
    onerror = _status if signature.result is ffi.typeof("Status") else None
    pointer = ffi.callback(signature, function, onerror=onerror)
    setattr(table, name, pointer)
    return pointer


def do_nothing(table: Any, *names: str) -> None:
    """Point slots at a C function that returns zero, and works after Python has gone."""
    for name in names:
        setattr(table, name, ffi.cast(ffi.typeof(getattr(table, name)), _RETURNS_ZERO))


def keep_forever(thing: object) -> None:
    """Save `thing` from the interpreter's shutdown, which onnxruntime's own clean-up follows."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def _status(kind: type[BaseException], error: BaseException, traceback: object) -> int:
    # Never EP_FAIL: on that code onnxruntime drops the provider and tries again on its own CPU kernels.
    code = _INVALID_ARGUMENT if isinstance(error, InputError) else _FAIL
    return api.CreateStatus(code, f"onnx_exec: {kind.__name__}: {error}".encode(errors="backslashreplace"))
