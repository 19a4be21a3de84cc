"""The core: it searches, shrinks and sorts failures for any kind of subject, and knows no q, k or v."""
