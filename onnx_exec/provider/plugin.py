"""The tables of callbacks through which onnxruntime drives the provider."""

import atexit
from typing import Any

from onnx_exec.provider import c_api
from onnx_exec.provider.c_api import API_VERSION, OK, Handle, api, ffi
from onnx_exec.provider.graphs import OrtGraph, OrtNode
from onnx_exec.provider.group import Group
from onnx_exec.provider.partition import claim

_CPU = 0
_PROVIDER_VERSION = b"1.0.0"


class _Table:
    """A C structure of callbacks, and the owner of everything that it points to."""

    def __init__(self, kind: str, **slots: Any) -> None:
        self.table = ffi.new(f"{kind} *")
        self._callbacks = [c_api.callback(self.table, name, function) for name, function in slots.items()]


class _Provider(_Table):
    """Serves one onnxruntime session."""

    def __init__(self, name: Any, options: dict[str, str]) -> None:
        super().__init__(
            "Provider", GetName=lambda _: name, GetCapability=self._get_capability, Compile=self._compile
        )
        self.table.version = API_VERSION
        # The groups go with the provider, which onnxruntime releases right after them.
        c_api.do_nothing(self.table, "ReleaseNodeComputeInfos")
        self._options = options
        self.groups: dict[Group, _Table] = {}

    def _get_capability(self, _: Handle, graph: Handle, support: Handle) -> int:
        fusion = ffi.new("FusionOptions *", {"version": API_VERSION, "drop_constant_initializers": True})
        for nodes in claim(OrtGraph(graph)):
            api.AddNodesToFuse(support, [node.handle for node in nodes], len(nodes), fusion)
        return OK

    def _compile(self, _: Handle, graphs: Any, fused: Any, count: int, infos: Any, _contexts: Handle) -> int:
        for index in range(count):
            group = Group(OrtGraph(graphs[index]), OrtNode(fused[index]), self._options)
            self.groups[group] = _compute_info(group)
            infos[index] = self.groups[group].table
        return OK


def _compute_info(group: Group) -> _Table:
    info = _Table("ComputeInfo", Compute=group.compute)
    info.table.version = API_VERSION
    c_api.do_nothing(info.table, "CreateState", "ReleaseState")
    return info


class Factory(_Table):
    """Makes a provider for each onnxruntime session. There is one, and it lasts as long as the process."""

    def __init__(self, name: str) -> None:
        self._name = ffi.new("char[]", name.encode())
        self._option_prefix = f"ep.{name.lower()}."
        vendor = ffi.new("char[]", b"onnx_exec")
        version = ffi.new("char[]", _PROVIDER_VERSION)
        super().__init__(
            "Factory",
            GetName=lambda _: self._name,
            GetVendor=lambda _: vendor,
            GetVersion=lambda _: version,
            GetSupportedDevices=self._get_supported_devices,
            CreateEp=self._create_provider,
            ReleaseEp=self._release_provider,
            CreateDataTransfer=self._create_data_transfer,
        )
        self.table.version = API_VERSION
        c_api.do_nothing(self.table, "GetVendorId", "IsStreamAware")
        self._exports = _Table("Exports", CreateEpFactories=self._create_factories)
        c_api.do_nothing(self._exports.table, "ReleaseEpFactory")
        self._providers: dict[Handle, _Provider] = {}
        # Sessions that outlive the interpreter must not call back into it.
        c_api.keep_forever(self)
        atexit.register(c_api.do_nothing, self.table, "ReleaseEp")

    def exports(self) -> dict[str, int]:
        """The symbols that onnxruntime looks for in a provider's library, and their addresses."""
        table = self._exports.table
        return {name: int(ffi.cast("uintptr_t", getattr(table, name))) for name in dir(table)}

    def groups(self) -> list[Group]:
        return [group for provider in list(self._providers.values()) for group in list(provider.groups)]

    def _create_factories(
        self, _name: Any, base: Handle, _logger: Handle, factories: Any, _room: int, count: Any
    ) -> int:
        c_api.connect(base)
        factories[0], count[0] = self.table, 1
        return OK

    def _get_supported_devices(
        self, _: Handle, hardware: Any, found: int, ours: Any, _room: int, count: Any
    ) -> int:
        """Whichever device computes, tensors are exchanged in host memory, so we stand as the CPU."""
        cpu = next(device for device in hardware[0:found] if api.HardwareDevice_Type(device) == _CPU)
        api.CreateEpDevice(self.table, cpu, ffi.NULL, ffi.NULL, ours)
        count[0] = 1
        return OK

    def _create_data_transfer(self, _: Handle, transfer: Any) -> int:
        transfer[0] = ffi.NULL
        return OK

    def _create_provider(self, *arguments: Any) -> int:
        # Options are checked when compiling: after a failure here, onnxruntime would go on without us.
        *_, session_options, _logger, out = arguments
        options = {
            key.removeprefix(self._option_prefix): value
            for key, value in c_api.session_config(session_options).items()
            if key.startswith(self._option_prefix)
        }
        provider = _Provider(self._name, options)
        out[0] = provider.table
        self._providers[out[0]] = provider
        return OK

    def _release_provider(self, _: Handle, provider: Handle) -> None:
        # The provider's callbacks make a cycle with it, so free its device memory now.
        self._providers.pop(provider).groups.clear()
