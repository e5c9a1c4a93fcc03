"""HTTP: routes, access control and the fast lane."""
