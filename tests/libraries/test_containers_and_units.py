"""xarray and pandas containers are read as their data. Units and masks are refused at every way in."""

import warnings

import numpy as np
import pytest

import ka
import ka.array as xp
from ka import ad

pd = pytest.importorskip("pandas")
pint = pytest.importorskip("pint")
unyt = pytest.importorskip("unyt")
xr = pytest.importorskip("xarray")

UNITS = pint.UnitRegistry()
X = np.array([1.0, 2.0, 4.0])


@ka.kernel
def double(y, x):
    y[ka.global_id()] = 2 * x[ka.global_id()]


class Tagged(np.ndarray):
    pass


class WithUnit(np.ndarray):
    """As astropy's arrays are."""

    unit = "km"


class Modular(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return getattr(ufunc, method)(*map(np.asarray, inputs), **options) % 3


CONTAINERS = {
    "DataArray": lambda: xr.DataArray(X.copy(), attrs={"units": "m"}),
    "Variable": lambda: xr.Variable("x", X.copy()),
    "coordinate": lambda: xr.Dataset(coords={"x": X}).x,
    "Series": lambda: pd.Series(X, index=["units", "mask", "filled"]),
    "column": lambda: pd.DataFrame({"a": X, "b": [1, 2, 3]})["a"],
    "Index": lambda: pd.Index(X),
    "pandas array": lambda: pd.Series(X).array,
    "subclass": lambda: X.copy().view(Tagged),
}
MEANINGFUL = {
    "pint": (lambda: X * UNITS.km, r"units \(kilometer\).*m_as"),
    "pint scalar": (lambda: 2.0 * UNITS.km, "units.*m_as"),
    "unyt": (lambda: X * unyt.km, r"units \(km\).*to_value"),
    "unyt scalar": (lambda: 2.0 * unyt.km, "units.*to_value"),
    "unyt ratio": (lambda: X * unyt.km / unyt.m, "units"),
    "unit attribute": (lambda: X.view(WithUnit), "units.*np.asarray"),
    "own arithmetic": (lambda: X.view(Modular), "np.asarray"),
    "xarray of pint": (lambda: xr.DataArray(X * UNITS.km), "units"),
    "mask": (lambda: np.ma.array(X, mask=[0, 1, 0]), "mask.*filled"),
    "masked constant": (lambda: np.ma.masked, "mask"),
    "nullable": (lambda: pd.Series([1, None, 3], dtype="Int64"), "Int64.*to_numpy"),
    "nullable array": (lambda: pd.array([1.0, None, 3.0]), "Float64.*to_numpy"),
    "nullable column": (lambda: pd.DataFrame({"a": X, "b": pd.array([1, None, 3])}), "Int64"),
    "categories": (lambda: pd.Series([3, 1, 2], dtype="category"), "category"),
}


def assigned(backend, value, key=...):
    target = backend.zeros(3)
    target[key] = value
    return target


def added_in_place(backend, value):
    target = backend.zeros(3)
    target += value
    return target


def launched(backend, value):
    y = backend.zeros(3)
    double(y, value, ndrange=3, backend=backend)
    return y / 2


WAYS_IN = {
    "launch": launched,
    "asarray": lambda b, v: b.asarray(v),
    "asarray with a dtype": lambda b, v: xp.asarray(v, np.float32, device=b),
    "in a list": lambda b, v: b.asarray([[v], [v]])[1, 0],
    "in a list of arrays": lambda b, v: xp.asarray([b.zeros(3), v], device=b)[1],
    "adapt": lambda b, v: ka.adapt(b, {"v": v})["v"],
    "full": lambda b, v: b.full(3, v),
    "function": lambda b, v: xp.maximum(b.zeros(3), v),
    "function alone": lambda b, v: xp.abs(v),
    "reduction": lambda b, v: xp.max(v, axis=()),
    "where": lambda b, v: xp.where(b.ones(3, bool), v, 0.0),
    "clip": lambda b, v: xp.clip(b.zeros(3), v, None),
    "stack": lambda b, v: xp.stack([b.zeros(3), v])[1],
    "linspace": lambda b, v: xp.linspace(v, v, 2, device=b)[0],
    "operator": lambda b, v: b.ones(3) * v,
    "ufunc": lambda b, v: np.add(b.zeros(3), v),
    "in place": added_in_place,
    "assignment": assigned,
    "assignment of a list": lambda b, v: assigned(b, [v], None),
    "assignment by indices": lambda b, v: assigned(b, v, [0, 1, 2]),
    "differentiated": lambda b, v: ad.grad(lambda x: (x * x).sum() / 2)(v),
    "captured by grad": lambda b, v: ad.grad(lambda w: (w * v).sum())(b.ones(3)),
    "tangent": lambda b, v: ad.jvp(lambda w: w + 1, (b.ones(3),), (v,))[1],
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_a_container_is_read_as_its_data(ka_backend, way):
    for name, make in CONTAINERS.items():
        with ka_backend:
            assert np.asarray(WAYS_IN[way](ka_backend, make())).tolist() == X.tolist(), name


@pytest.mark.parametrize("way", WAYS_IN)
def test_units_and_masks_are_refused_with_the_remedy(ka_backend, way):
    for name, (make, words) in MEANINGFUL.items():
        with warnings.catch_warnings(), pytest.raises(ka.Error, match=words):
            warnings.simplefilter("error", pint.UnitStrippedWarning)
            WAYS_IN[way](ka_backend, make())
            pytest.fail(f"{name} was taken")


@pytest.mark.parametrize("name", ["pint scalar", "unyt scalar", "masked constant"])
def test_a_scalar_with_units_is_refused_where_a_number_goes(ka_backend, name):
    make, words = MEANINGFUL[name]
    x = ka_backend.ones(3)
    for use in (
        x.fill,
        lambda v: x.__setitem__(0, v),
        lambda v: x.__setitem__(x > 0, v),
        lambda v: xp.arange(v, device=ka_backend),
        lambda v: xp.full_like(x, v),
        lambda v: x[[v]],
        lambda v: xp.random.default_rng(0, ka_backend).normal(v, 1.0, 3),
        lambda v: xp.random.default_rng(0, ka_backend).uniform(0.0, v, 3),
        lambda v: np.add(x, v, out=x, casting="unsafe"),
    ):
        with pytest.raises(ka.LaunchError, match=words):
            use(make())
    assert x.tolist() == [1, 1, 1]


def test_a_data_array_and_a_memmap_are_written_in_place(ka_backend, tmp_path):
    data = xr.Dataset({"u": (("y", "x"), np.zeros((2, 3)))})
    mapped = np.memmap(tmp_path / "file", np.float64, "w+", shape=3)
    for _ in range(6):
        double(data.u.isel(y=1), X, ndrange=3, backend=ka_backend)
        double(mapped, data.u[1], ndrange=3, backend=ka_backend)
    xp.negative(ka_backend.asarray(X), out=data["u"][0])
    assert data.u.values.tolist() == [[-1, -2, -4], [2, 4, 8]] and mapped.tolist() == [4, 8, 16]


def test_a_write_that_the_container_would_not_see_is_refused(ka_backend):
    mixed = pd.DataFrame({"a": X, "b": [1, 2, 3]})
    for target in (mixed, pd.Index(X), pd.RangeIndex(3), xr.Dataset(coords={"x": X}).x):
        with pytest.raises(ka.LaunchError, match="read-only"):
            double(target, np.ones(target.shape), ndrange=target.shape, backend=ka_backend)
        with pytest.raises(ValueError, match="read-only"):
            xp.add(ka_backend.ones(target.shape, int), 1, out=target)
    assert ka_backend.asarray(mixed).tolist() == [[1, 1], [2, 2], [4, 3]]


def test_a_data_array_that_is_read_from_its_file_each_time_is_not_written(ka_backend, tmp_path):
    pytest.importorskip("scipy")
    xr.Dataset({"u": ("x", X)}).to_netcdf(tmp_path / "u.nc", engine="scipy")
    with xr.open_dataset(tmp_path / "u.nc", cache=False) as data:
        assert launched(ka_backend, data.u).tolist() == X.tolist()
        with pytest.raises(ka.LaunchError, match="read-only"):
            double(data.u, X, ndrange=3, backend=ka_backend)


def test_containers_are_indices(ka_backend):
    x = ka_backend.asarray(X)
    assert x[pd.Series([2, 0])].tolist() == [4, 1] and x[xr.DataArray(X) > 1].tolist() == [2, 4]


def test_a_list_that_holds_itself_is_refused(ka_backend):
    cycle = []
    cycle += [cycle]
    with pytest.raises(ValueError):
        ka_backend.asarray(cycle)


@pytest.mark.parametrize("name", MEANINGFUL)
def test_a_captured_quantity_is_refused(ka_backend, name):
    make, words = MEANINGFUL[name]
    captured = make()
    if isinstance(captured, np.ndarray) and captured is not np.ma.masked:
        captured.flags.writeable = False
    for use in (lambda x: x * captured, lambda x: x + captured[0], lambda x: np.sqrt(captured)):
        with pytest.raises(ka.CompileError, match=words):
            xp.map(use, ka_backend.ones(3))


def test_a_kernel_may_capture_a_magnitude_but_not_a_container(ka_backend):
    gravity, table = 9.5 * UNITS.m, xr.DataArray(X)
    assert xp.map(lambda x: x * gravity.magnitude, ka_backend.ones(1)).tolist() == [9.5]
    with pytest.raises(ka.CompileError, match="DataArray 'table'.*argument"):
        xp.map(lambda x: x * table[0], ka_backend.ones(1))
