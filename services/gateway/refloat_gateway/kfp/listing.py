"""Filters, sorts and pages a list in the way that KFP's list routes do.

It all happens in memory, and a page token is just an offset into the sorted list.
"""

import json
import operator
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Final

from pydantic import BaseModel, ConfigDict

from refloat.common.errors import Refused
from refloat.common.model import Json
from refloat.common.problems import quote

_OPERATIONS: Final[dict[tuple[int, str], Callable[[Json, Json], bool]]] = {
    (1, "EQUALS"): operator.eq,
    (2, "NOT_EQUALS"): operator.ne,
    (3, "GREATER_THAN"): operator.gt,
    (5, "GREATER_THAN_EQUALS"): operator.ge,
    (6, "LESS_THAN"): operator.lt,
    (7, "LESS_THAN_EQUALS"): operator.le,
    (8, "IN"): lambda value, values: value in values,
    (9, "IS_SUBSTRING"): lambda value, part: part in value,
}
"""A filter names an operation by its number or its name in KFP's protocol."""
_KEYS: Final = (
    "run_id", "experiment_id", "display_name", "description", "namespace", "state", "storage_state",
    "created_at", "scheduled_at", "finished_at", "updated_at", "name", "recurring_run_id",
    "pipeline_id", "pipeline_version_id",
)  # fmt: skip


class Listing(BaseModel):
    """The query of a list request. kfp.Client sends an empty string for what is not set."""

    model_config = ConfigDict(extra="forbid")

    page_token: str = ""
    page_size: int = 20
    sort_by: str = ""
    filter: str = ""
    namespace: str = ""
    experiment_id: str = ""
    skip_count: bool = False
    """It allows a server to leave out the total. Refloat accepts it, and counts anyway."""

    def narrowed(self, items: Iterable[Json]) -> list[Json]:
        """Those that are in the experiment and in the namespace that the query names, if any."""
        wanted = self.model_dump(include={"experiment_id", "namespace"}, exclude_defaults=True)
        return [item for item in items if wanted.items() <= item.items()]

    def page(self, name: str, items: list[Json]) -> Json:
        """The response's body, which has one page of `items` under the key `name`."""
        try:
            tests = _predicates(json.loads(self.filter or "{}"))
            items = [item for item in items if all(test(item) for test in tests)]
            start = max(int(self.page_token or 0), 0)
        except (ValueError, TypeError, LookupError, AttributeError, StopIteration, RecursionError):
            raise Refused("invalid", "the filter or the page token cannot be read") from None
        key, _, order = (self.sort_by.strip() or "created_at").partition(" ")
        key, order = _key(key), order.strip().lower()
        if order not in ("", "asc", "desc"):
            raise Refused("invalid", f"cannot sort in the order {quote(order)}. Use asc or desc.")
        items.sort(key=lambda item: str(_value(item, key)), reverse=order == "desc")
        end = start + (min(self.page_size, 1000) if self.page_size > 0 else 20)
        more = {"next_page_token": str(end)} if end < len(items) else {}
        return {name: items[start:end], "total_size": len(items), **more}


def _value(item: Json, key: str) -> Json:
    if key.startswith("tags."):
        return item.get("tags", {}).get(key.removeprefix("tags."), "")
    found = item.get(key) or (item.get("pipeline_version_reference") or {}).get(key)
    return found or (item["display_name"] if key == "name" else "")


def _key(key: str) -> str:
    if key not in _KEYS and not key.startswith("tags."):
        raise Refused("invalid", f"cannot filter or sort by {quote(key)}. Use {', '.join(_KEYS)}.")
    return key


def _predicates(written: Json) -> list[Callable[[Json], bool]]:
    if unknown := sorted(written.keys() - {"predicates"}):
        raise Refused("invalid", f"a filter has only `predicates`, and no {quote(unknown[0])}.")
    return [_predicate(each) for each in written.get("predicates") or ()]


def _predicate(predicate: Json) -> Callable[[Json], bool]:
    """Turn one predicate of a filter into a function that tests an item."""
    key = _key(predicate["key"])
    holds = next(test for names, test in _OPERATIONS.items() if predicate["operation"] in names)
    # The SDK's own model of a predicate has every kind of value, with None for the unused ones.
    [wanted] = (v for n, v in predicate.items() if n not in ("key", "operation") and v is not None)
    wanted = wanted["values"] if isinstance(wanted, dict) else wanted
    is_list = isinstance(wanted, list)
    is_text = all(isinstance(each, str) for each in (wanted if is_list else [wanted]))
    if not is_text or is_list != (predicate["operation"] in (8, "IN")):
        message = f"compare {key} with a `stringValue`, or for IN with `stringValues`."
        raise Refused("invalid", message)
    if key in _KEYS and key.endswith("_at"):
        moment = datetime.fromisoformat(wanted)
        return lambda item: bool(item.get(key)) and holds(item[key], moment)
    return lambda item: holds(_value(item, key), wanted)
