from workbench.patches.fingerprint import fingerprint


class Plain:
    def shift(self, x, step=1):
        return x.roll(-step)


class Documented:
    def shift(self, x: object, step: int = 1) -> object:
        """Roll back."""
        return x.roll(
            -step,  # towards the origin
        )


class Reversed:
    def shift(self, x, step=1):
        return x.roll(step)


def test_documentation_and_formatting_do_not_count():
    assert fingerprint([Plain.shift]) == fingerprint([Documented.shift]) is not None


def test_a_changed_sign_counts():
    assert fingerprint([Plain.shift]) != fingerprint([Reversed.shift])


def test_a_function_without_source_has_none():
    assert fingerprint([Plain.shift, len]) is None
