"""One file a patch. `ascend-overlay gate --package site-patches` adds gate_records/."""
