from onnx_exec.runtime.device import Device


def devices() -> list[Device]:
    return [Device()]


def select(wanted: str | Device | None = None) -> Device:
    return Device()
