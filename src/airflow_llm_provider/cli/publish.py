"""The command ``publish``."""

import json
from argparse import Namespace

from airflow_llm_provider.cli.files import read_file
from airflow_llm_provider.publish import Publication, publish
from airflow_llm_provider.threads import Stop
from airflow_llm_provider.types import Login


def publish_results(arguments: Namespace, stop: Stop) -> None:
    publication = Publication.parse(read_file(arguments.file))
    found: dict[str, Login] = {}
    if conn_ids := publication.conn_ids():  # Importing Airflow takes seconds.
        from airflow_llm_provider.hooks.connections import logins

        found = logins(conn_ids)
    print(json.dumps(publish(publication, found, stop), indent=2))
