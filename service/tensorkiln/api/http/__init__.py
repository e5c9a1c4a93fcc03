"""HTTP/1 connections, and the fast lane that answers plain inference on them."""
