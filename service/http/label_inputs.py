"""The audit labels in a request, as JSON or CSV."""

from starlette.datastructures import Headers

from ...calibrators.files.table import LABEL_KEYS, read_rows
from ..audit.labels import Label
from .errors import RefusalError
from .multipart import multipart_boundary, split_parts
from .request_body import is_json, json_object


def from_body(body: bytes, headers: Headers) -> list[Label]:
    if boundary := multipart_boundary(headers):
        body = b"".join(part.read() for part in split_parts(body, boundary, most=1))
    if not is_json(body):
        return _from_csv(body)
    labels = json_object(body).get("labels")
    if not isinstance(labels, list) or not all(isinstance(each, dict) for each in labels):
        raise RefusalError(422, 'the JSON body must be {"labels": [{"audit_id": "...", "label": "..."}, ...]}')
    return [Label(each.get("audit_id"), each.get("label")) for each in labels]


def _from_csv(body: bytes) -> list[Label]:
    try:
        header, *rows = read_rows(body.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise RefusalError(422, "the labels must be JSON, or CSV saved as UTF-8") from None
    headings = [cell.strip().lower().replace(" ", "_") for cell in header.cells]
    ids = [column for column, heading in enumerate(headings) if heading == "audit_id"]
    labels = [column for column, heading in enumerate(headings) if heading in LABEL_KEYS]
    if len(ids) != 1 or len(labels) != 1:
        raise RefusalError(
            422, f"the CSV needs one column headed audit_id and one headed label; line {header.line} has {headings[:8]}"
        )
    return [Label(row.cells[ids[0]], row.cells[labels[0]]) for row in rows]
