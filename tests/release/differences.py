"""What differs between two records of one model type."""

SHOWN = 4  # of a setting's tensors; once one differs, most do


def differences(old, new):
    """Lines of text; none if the records are the same."""
    lines = []
    for setting in old | new:
        before, after = (record.get(setting, {"error": "not recorded"}) for record in (old, new))
        if before.get("error") != after.get("error"):
            lines.append(f"{setting}: {before.get('error', 'ran')} -> {after.get('error', 'ran')}")
            lines += after.get("traceback", "").splitlines()
        elif "error" not in before:
            tensors, calls = (_changes(before[part], after[part]) for part in ("tensors", "calls"))
            if tensors:
                lines.append(f"{setting}: {len(tensors)} of {len(before['tensors'])} tensors")
                lines += tensors[:SHOWN]
            if calls:
                lines += [f"{setting}: [kernel calls, stock calls]", *calls]
    return lines


def _changes(old, new):
    names = [name for name in old | new if old.get(name) != new.get(name)]
    return [f"  {name}: {old.get(name, 'absent')} -> {new.get(name, 'absent')}" for name in names]
