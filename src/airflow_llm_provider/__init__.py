"""Scheduled batch inference for Apache Airflow. The scheduler imports this all day, so it imports nothing."""
