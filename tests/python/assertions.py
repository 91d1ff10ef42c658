"""Assertions that several scripts share."""


def raises(exception, words, call, *arguments, **options):
    """Asserts that the call raises `exception`, with `words` in its message."""
    try:
        call(*arguments, **options)
    except exception as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"{call.__name__}{arguments} did not raise")
