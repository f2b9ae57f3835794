from pathlib import Path

import pytest


def pytest_collection_modifyitems(items):
    """An entry's laws run one after another, while its programs and traces are still in memory."""
    here = Path(__file__).parent
    places = [
        i for i, t in enumerate(items) if t.path.parent == here and t.path.stem != "test_table"
    ]
    laws = [items[i] for i in places]

    def entry(item):
        call = getattr(item, "callspec", None) and item.callspec.params.get("call")
        return call.name if call else ""

    for item in laws:
        item.add_marker(pytest.mark.long)
    for i, item in zip(places, sorted(laws, key=entry), strict=True):
        items[i] = item
