from airflow_llm_provider.cli import main

main()
