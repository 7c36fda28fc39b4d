import copy

import pytest
from numpy.testing import assert_allclose

import autodiff as ad
from autodiff.parallel import ParallelDevice


@pytest.fixture
def device():
    return ParallelDevice(2)


@pytest.mark.filterwarnings("ignore::autodiff.transforms.jit.NotCompiledWarning")
def test_jit_never_freezes_a_packed_value(device):
    variable, captured = ad.Variable(device.pack([1.0, 2.0])), device.pack([[1.0], [1.0]])
    read = ad.jit(lambda x: device.unpack(variable * captured[0] * x)[1])
    make = ad.jit(lambda x: device.pack([x, 2 * x]))
    for x in (1.0, 2.0, 3.0):
        variable.assign(x)
        captured[0] = x
        assert read(x) == x**3 and device.unpack(make(x)) == [x, 2 * x]


@pytest.mark.parametrize("packed", [False, True])
def test_a_variable_holds_one_value_per_component(device, packed):
    variable = ad.Variable(device.pack([0.0, 0.0]) if packed else 0.0)
    variable.assign(20.0)
    variable.assign_add(device.pack([3.0, -2.0]))
    twin = copy.deepcopy(variable)
    assert device.unpack(variable) == [23, 18]
    variable.assign(1.0)
    assert device.unpack(variable) == [1, 1] and device.unpack(twin) == [23, 18]


@pytest.mark.parametrize("summed, expected", [(True, [0.25, 0.25]), (False, [0.81, 0.36])])
def test_all_sum_keeps_a_variables_components_equal(device, summed, expected):
    variable, data = ad.Variable(device.pack([1.0, 1.0])), device.pack([1.0, 2.0])
    for _ in range(2):
        with ad.Tape() as tape:
            loss = (variable * data) ** 2
        gradient = tape.gradient(loss, variable)
        variable.assign_sub(0.05 * (device.all_sum(gradient) if summed else gradient))
    assert_allclose(device.unpack(variable), expected)


def test_a_variable_is_not_split_under_a_tape_that_has_read_it(device):
    variable = ad.Variable(2.0)
    with ad.Tape() as tape:
        y = variable * device.pack([1.0, 2.0])
    with pytest.raises(ad.Error, match="packed from the start"):
        variable.assign(device.pack([1.0, 2.0]))
    assert tape.gradient(y, variable) == 3
    variable.assign(device.pack([1.0, 2.0]))
    assert device.unpack(variable) == [1, 2]
