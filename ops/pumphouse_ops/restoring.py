"""For `worker --config`: applies a file's pipelines whenever Redis is found without them."""

import logging
import time
from collections.abc import Mapping
from typing import NoReturn

from pumphouse.admin import Admin
from pumphouse.errors import PumphouseError
from pumphouse.secrets import Secrets
from pumphouse.specs import PipelineSpec
from pumphouse_ops import applying, checking

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5
_RETRY_SECONDS = 2


def keep_applied(admin: Admin, pipelines: Mapping[str, PipelineSpec], secrets: Secrets) -> NoReturn:
    """Never changes a stored pipeline, and never brings back one that an operator removed."""
    said: dict[str, str] = {}
    while True:
        failures = {}
        try:
            missing = pipelines.keys() - admin.names()
        except PumphouseError:
            missing = set()
        for name in sorted(missing):
            try:
                _restore(admin, name, pipelines[name], secrets)
            except PumphouseError as error:
                failures[name] = str(error)
                if said.get(name) != failures[name]:
                    log.error("%s is not in Redis, and could not be applied. %s", name, error)
        said = failures
        time.sleep(_RETRY_SECONDS if failures else _LOOK_SECONDS)


def _restore(admin: Admin, name: str, spec: PipelineSpec, secrets: Secrets) -> None:
    if admin.was_removed(name) or admin.find(name):
        return
    (checked,) = checking.check({name: spec}, secrets)
    if checked.problems:
        raise checked.problems[0].error
    if losses := list(applying.losses(checked, None)):
        raise PumphouseError("unconfirmed", losses[0], "To agree, run `pumphouse apply` yourself.")
    warning = applying.apply(admin, checked, secrets, only_if_missing=True)
    log.log(logging.ERROR if warning else logging.INFO, "%s", warning or f"{name} was applied")
