"""Small pictures of a failure: the weights that were expected, those that were used, and the error."""

import numpy as np

from attncheck.harness.data.dtypes import Array
from attncheck.harness.data.evidence import Failure, excess
from attncheck.harness.data.findings import Grid, Shown
from attncheck.harness.subject import Subject
from attncheck.kernels.call import Call
from attncheck.kernels.numbers.values import one_hot
from attncheck.kernels.oracle.expected import expect

ROWS, COLUMNS = 12, 16
MOST_SCORES = 2**22  # for the weights to be read out


def grids_of(subject: Subject, failure: Failure) -> list[Grid]:
    claim, call = failure.claim, failure.calls[-1]
    assert isinstance(call, Call)
    if claim is None or claim.measure != "output":
        return []
    ratio = excess(failure.got, claim.expected, claim.allowed)
    ratio = ratio[..., None] if claim.output == "lse" else ratio.reshape((1,) * (4 - ratio.ndim) + ratio.shape)
    b, h, i, j = map(int, np.unravel_index(np.argmax(ratio), ratio.shape))
    rows = _around(i, ratio.shape[2], ROWS)
    columns = _around(j, ratio.shape[3], COLUMNS)
    grids = [_grid("error over bound", f"{claim.output}[{b}, {h}]", ratio[b, h], rows, columns)]
    if (
        claim.output == "out"
        and not call.case.uses_cache
        and "dropout_p" not in call
        and call.case.scores <= MOST_SCORES
    ):
        call = Call(call.case.without("grads"), call.changed(dout=None).tensors, call.options, np.array(rows))
        expected = np.zeros((rows.stop, call.case.kv_len))
        expected[rows] = expect(call, subject.spec).weights[b, h]
        keys = _around(call.case.kv_len - 1, call.case.kv_len, COLUMNS)
        observed = _observed_weights(subject, call, keys)
        if observed is not None:
            head = f"batch row {b}, head {h}"
            grids[:0] = [
                _grid("expected weights", head, expected, rows, keys),
                _grid("observed weights", head, observed[b, h], rows, keys),
            ]
    return grids


def _observed_weights(subject: Subject, call: Call, keys: range) -> Array | None:
    """Reads the backend's own weights out through a one-hot V, a few keys at a time."""
    width = call["v"].shape[3]
    observed = np.zeros((*call["q"].shape[:3], keys.stop + width))
    for start in keys[::width]:
        result = subject.execute(call.changed(v=one_hot(call["v"].shape, start)))
        if result.status != "ok" or result["out"].shape != observed[..., :width].shape:
            return None
        observed[..., start : start + width] = result["out"]
    return observed


def _around(index: int, length: int, most: int) -> range:
    start = max(0, min(index - most // 2, length - most))
    return range(start, min(length, start + most))


def _grid(shows: Shown, part: str, matrix: Array, rows: range, columns: range) -> Grid:
    cells = [[float(f"{matrix[i, j]:.4g}") for j in columns] for i in rows]
    return Grid(title=f"{shows}, {part}", shows=shows, first_row=rows.start, first_column=columns.start, cells=cells)
