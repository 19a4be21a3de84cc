"""A kernel's call, which properties and rivals change by hand."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from attncheck.harness.data.call import BaseCall, Tensor
from attncheck.harness.data.dtypes import rounded
from attncheck.kernels.case import Case

GRADIENTS = ("dq", "dk", "dv", "dbias")


@dataclass(frozen=True, eq=False)
class Call(BaseCall):
    case: Case

    def changed(self, **arguments: Any) -> Call:
        """A copy with other arguments. None removes one, and arrays are rounded to their dtype."""
        tensors, options = dict(self.tensors), dict(self.options)
        for name, value in arguments.items():
            if value is None:
                tensors.pop(name, None)
                options.pop(name, None)
            elif hasattr(value, "shape"):
                old = tensors.get(name) or Tensor(value, self.case.dtype if name == "bias" else value.dtype.name)
                tensors[name] = old._replace(values=rounded(value, old.dtype))
            else:
                options[name] = value
        same_queries = tensors["q"].values.shape == self["q"].shape
        changed = Call(self.case, tensors, options, self.rows if same_queries else None)
        return replace(changed, case=self.case.edit(**changed.sizes(), **changed._features()))

    def sizes(self) -> dict[str, int]:
        """The case's sizes, as far as the tensors show them."""
        batch, q_heads, q_len, _ = self["q"].shape
        sizes = {"batch": batch, "q_heads": q_heads, "q_len": q_len, "kv_heads": self["k"].shape[1]}
        if "cu_seqlens_q" in self:
            counts = np.diff(self["cu_seqlens_q"])
            sizes |= {"batch": len(counts), "q_len": int(counts.max(initial=0))}
        if "block_table" not in self:
            sizes["kv_len"] = self["k"].shape[2]
        return sizes

    def _features(self) -> dict[str, Any]:
        """The fields nearest to this call, so that triggers speak of what was really passed."""
        fields: dict[str, Any] = {}
        kind: Any = self.case.kind
        for feature in kind.features:
            name, plain = feature.field, Case.plain()[feature.field]
            if feature.read:
                fields |= feature.read(self)
            elif name in feature.options:
                fields[name] = self.options.get(name, plain)
            elif feature.build or feature.pattern:
                if feature.keywords[0] not in self:
                    fields[name] = plain
                elif feature.per_row:
                    fields[name] = tuple(self[feature.keywords[0]].tolist())
        return fields
