"""The barrier that users call. Few ranks take one step, and otherwise it is that of `agree`."""

from functools import lru_cache

import torch

from bluefog_lite.backends.host import direct
from bluefog_lite.compute.buffer import NOTHING
from bluefog_lite.engine.fast.header import HeaderTemplate, make_template
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.engine.wire.frames import OpKey
from bluefog_lite.group.barrier import agree
from bluefog_lite.group.group import Call

_DESCRIPTION = "barrier"


def barrier(call: Call) -> None:
    ranks = tuple(call.view.job_ranks)
    if call.group.membership is not None or not direct.is_direct(ranks, call.view.local):
        agree(call, _DESCRIPTION)
        return
    route, template = direct.copying_route(call.engine.rank, ranks, ranks, ()), _template(call.key)

    def make_task(*_: object) -> Task:
        sends = [(peer, NOTHING, 1.0) for peer in route.destinations]
        return Task(_DESCRIPTION, [Exchange(sends, route.sources)])

    assert template.like is not None
    handle = direct.start(call, route, template, template.like.data_ptr(), make_task)
    (handle or call.run(make_task())).collect()


@lru_cache(maxsize=256)
def _template(key: OpKey) -> HeaderTemplate:
    return make_template(key, _DESCRIPTION, False, 0, torch.float32, ())
