"""Cache geometry, layouts, pools and transfer plans. No I/O."""
