"""Templating, kill signals, XCom, assets and links. The work itself is done below."""

from airflow_llm_provider.operators.batch import BatchInferenceOperator
from airflow_llm_provider.operators.evaluate import EvaluateOperator
from airflow_llm_provider.operators.forget import ForgetOperator
from airflow_llm_provider.operators.group import BatchInferenceGroup
from airflow_llm_provider.operators.publish import PublishOperator
from airflow_llm_provider.operators.suite import EvalSuite

__all__ = [
    "BatchInferenceGroup",
    "BatchInferenceOperator",
    "EvalSuite",
    "EvaluateOperator",
    "ForgetOperator",
    "PublishOperator",
]
