"""`onnx-exec devices`."""

from onnx_exec.cli.arguments import JsonOption
from onnx_exec.cli.display import print_json, print_table
from onnx_exec.runtime import discovery


def devices(as_json: JsonOption = False) -> None:
    """List the devices that --device can name."""
    found = [{"id": device.id, "name": device.name, "kind": device.kind} for device in discovery.devices()]
    if as_json:
        print_json(found)
    else:
        print_table(["id", "name", "kind"], (list(device.values()) for device in found))
