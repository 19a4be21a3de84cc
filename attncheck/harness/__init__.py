"""Cases, the backend contract, the reference, the worker and the search. Imports no other part."""
