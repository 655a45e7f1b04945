"""What the operators share: careful templating, and retries only where a retry can help."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator

from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.runtimes import Settings

try:
    from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
except ImportError:  # Airflow 3.1
    from airflow.exceptions import AirflowFailException, AirflowSkipException  # type: ignore[no-redef]

if TYPE_CHECKING:
    from airflow.sdk import Context
    from jinja2 import Environment

__all__ = ["AirflowFailException", "AirflowSkipException", "ProviderOperator", "retry_only_what_can_pass"]


class ProviderOperator(BaseOperator):
    """Renders only strings that hold Jinja, so that ``stop=["\\n"]`` survives, and never renders in place."""

    def render_template(
        self, content: Any, context: Context, jinja_env: Environment | None = None, seen_oids: set[int] | None = None
    ) -> Any:
        def render(inner: Any) -> Any:
            return self.render_template(inner, context, jinja_env, seen_oids)

        if isinstance(content, Settings):  # Several tasks may share one engine.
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


@contextlib.contextmanager
def retry_only_what_can_pass() -> Iterator[None]:
    try:
        yield
    except ProviderError as error:
        # The message says it all, and the frames of our own threads would only bury it.
        if error.retryable or isinstance(error, AirflowFailException):
            raise error.with_traceback(None) from None
        raise AirflowFailException(str(error)) from None
