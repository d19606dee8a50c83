"""Faster row primitives. They see plain rows and know no option."""
