"""What the operators share: careful templating, and retries only where a retry can help."""

from __future__ import annotations

import dataclasses
import logging
import os
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, XComArg

from airflow_llm_provider.component import Component, hide_secrets
from airflow_llm_provider.errors import ProviderError

try:
    from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
except ImportError:  # Airflow 3.1
    from airflow.exceptions import AirflowFailException, AirflowSkipException  # type: ignore[no-redef]

if TYPE_CHECKING:
    from airflow.sdk import Context
    from jinja2 import Environment

__all__ = ["AirflowFailException", "AirflowSkipException", "ProviderOperator", "failing_without_needless_retries"]

log = logging.getLogger(__name__)


class ProviderOperator(BaseOperator):
    """Renders only strings that hold Jinja, so that ``stop=["\\n"]`` survives, and never renders in place."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, hide_secrets(value) if name == "engine" else value)

    @classmethod
    def partial(cls, **arguments: Any) -> Any:
        """Airflow stores a mapped task's arguments without making an operator of them."""
        hidden = {name: hide_secrets(value) if name == "engine" else value for name, value in arguments.items()}
        return super().partial(**hidden)

    def render_template(
        self, content: Any, context: Context, jinja_env: Environment | None = None, seen_oids: set[int] | None = None
    ) -> Any:
        def render(inner: Any) -> Any:
            return self.render_template(inner, context, jinja_env, seen_oids)

        if isinstance(content, Component):  # Several tasks may share one engine.
            return dataclasses.replace(content, **{name: render(value) for name, value in vars(content).items()})
        if isinstance(content, os.PathLike) and not hasattr(content, "conn_id"):
            content = os.fspath(content)
        if isinstance(content, str):
            if "{{" not in content and "{%" not in content:
                return content
            rendered = super().render_template(content, context, jinja_env, seen_oids)
            return None if rendered == "None" else rendered
        if callable(content):
            return content
        return super().render_template(content, context, jinja_env, seen_oids)

    def _set_xcomargs_dependencies(self) -> None:
        """Airflow doesn't look for another task's ``.output`` inside an object."""
        super()._set_xcomargs_dependencies()
        XComArg.apply_upstream_relationship(self, [_options(getattr(self, name)) for name in self.template_fields])


def _options(value: object) -> object:
    return [_options(option) for option in vars(value).values()] if isinstance(value, Component) else value


class failing_without_needless_retries:
    """Logs an expected failure, and raises it without our own frames, which would bury its message in Airflow's log.

    This is a class because ``contextlib.contextmanager`` gives an exception its whole traceback back.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ProviderError):
            if isinstance(error, AirflowSkipException):
                log.warning("%s\nThe task is skipped, as on_pause says.", error)
            else:
                log.error("%s%s", error, "" if error.retryable else "\nA retry wouldn't cure this, so there is none.")
            if error.retryable or isinstance(error, AirflowFailException | AirflowSkipException):
                raise error.with_traceback(None) from None
            raise AirflowFailException(str(error)) from None
