"""The modes. Each has one file, which says what a row asks the engine, and which result columns the row gets."""

from airflow_llm_provider.modes.base import Mode
from airflow_llm_provider.modes.chat import Chat
from airflow_llm_provider.modes.classify import Classify
from airflow_llm_provider.modes.completion import Completion
from airflow_llm_provider.modes.embedding import Embedding
from airflow_llm_provider.modes.loglikelihood import Loglikelihood
from airflow_llm_provider.modes.rerank import Rerank
from airflow_llm_provider.modes.transcription import Transcription

__all__ = ["MODES", "Mode"]

MODES: dict[str, type[Mode]] = {
    mode.name: mode for mode in (Chat, Completion, Embedding, Loglikelihood, Classify, Rerank, Transcription)
}
