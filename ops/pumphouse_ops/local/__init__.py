"""Throwaway servers, workers and workloads on this machine."""
