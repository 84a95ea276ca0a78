"""A worker's record is checked before it is trusted."""

import pytest

from pdmesh.errors import RequestError
from pdmesh.membership.records import check_record
from pdmesh.v1.worker_pb2 import ROLE_DECODE, WORKER_STATE_READY, WorkerRecord


@pytest.mark.parametrize(
    "change",
    [
        {"address": "unix:/run/other.sock"},
        {"address": "dns://elsewhere/host:80"},
        {"address": "host:99999"},
        {"id": "two\nlines"},
        {"num_replicas": 2**31},
        {"geometries": []},
        {"geometries": [{"page_size": 0}]},
    ],
)
def test_a_worker_record_with_a_bad_field_is_refused_by_its_name(change):
    info = {"id": "d", "incarnation": "i", "address": "[::1]:80", "role": ROLE_DECODE}
    info["geometries"] = [{"page_size": 16}]
    status = {"state": WORKER_STATE_READY}
    check_record(WorkerRecord(info=info, status=status))
    with pytest.raises(RequestError, match=next(iter(change))):
        check_record(WorkerRecord(info=info | change, status=status))
