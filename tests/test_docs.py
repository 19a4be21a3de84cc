import re
import runpy
from pathlib import Path

import pytest

from attncheck.kernels.case import Case
from attncheck.kernels.contract import DECLARATIONS
from attncheck.kernels.features import KEYWORDS
from attncheck.kernels.properties import PROPERTIES
from harnessing import PlanAlone

DOCS = Path(__file__).parents[1] / "docs"


def test_the_table_of_backends_does_not_list_a_feature_that_is_ignored(backends):
    """Cases on which it changes nothing do pass."""
    passed_and_not = runpy.run_path(str(DOCS.parent / "scripts" / "backend_table.py"))["passed_and_not"]
    search = PlanAlone(backends("samples:ignores_the_cap_and_the_window"))
    search.run()
    passed, others = passed_and_not(search.summary())
    assert "backward" in passed and set(others) == {"softcap", "window"}


def test_every_property_is_listed_with_its_own_reason_and_under_what_it_adds():
    sections = dict(re.findall(r"(?ms)^## (.*?)$(.*?)(?=^## )", (DOCS / "properties.md").read_text()))
    for each in PROPERTIES[1:]:
        adds = "Those that only choose cases" if each.only_chooses_cases else "Those that add calls or claims"
        assert f"| `{each.name}` | {each.why_it_holds} |" in sections["Notes" if each.note else adds]


@pytest.mark.parametrize(
    ("page", "names"), [("properties.md", Case.plain()), ("own-backend.md", (*DECLARATIONS, *KEYWORDS))]
)
def test_every_name_that_users_type_is_in_the_manual(page, names):
    assert set(names) <= set(re.findall(r"`(\w+)", (DOCS / page).read_text()))
