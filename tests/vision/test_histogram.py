import numpy as np
import pytest
from gpu_cases import gpu_like

from onnx_exec import InputError, vision
from onnx_exec.vision import histograms


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def bincount(image):
    return np.array([np.bincount(image[..., n].ravel(), minlength=256) for n in range(image.shape[2])])


def check_sizes(device):
    one_colour = np.full((301, 299, 3), (0, 77, 255), np.uint8)
    for image in (
        noise(211, 317, 3),
        one_colour,
        noise(1, 1, 3),
        noise(0, 5, 3),
        noise(90, 70, 3)[::2, ::-1],
    ):
        np.testing.assert_array_equal(vision.histogram(image, device), bincount(image), strict=True)


def test_equals_bincount(device):
    check_sizes(device)


@pytest.mark.parametrize(("name", "marker"), [("cpu", "bins_1"), ("gpu", "atomic_add(bins")])
def test_the_kernel_counts_in_parts(cpu, name, marker):
    device = cpu if name == "cpu" else gpu_like(cpu.handle, "portable")
    check_sizes(device)
    first, *_ = histograms._session(device, (3,)).profile({"image": noise(211, 317, 3)})
    assert first.engine == "opencl" and marker in first.source


def test_a_grey_device_tensor_is_counted_where_it_is(cpu):
    image = noise(123, 457)
    np.testing.assert_array_equal(vision.histogram(cpu.tensor(image)), bincount(image[..., None])[0])


@pytest.mark.parametrize(
    "image", [np.zeros((4, 4), np.uint16), np.zeros((4, 4)), noise(9), noise(1, 4, 4, 3)]
)
def test_other_arrays_are_refused(image):
    with pytest.raises(InputError, match="needs uint8"):
        vision.histogram(image, "numpy")
