"""Watches and operates Kafka Connect's connectors."""
