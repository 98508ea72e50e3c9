from ropewalk.text.memoization import MAX_CACHED_CHARACTERS, memoize_by_size


def test_memoization_evicts_by_size_and_skips_oversized_entries():
    computed = []

    @memoize_by_size
    def record_call(text):
        computed.append(text[0])

    third = MAX_CACHED_CHARACTERS // 3
    for letter, length in [("a", third), ("a", third), ("b", third), ("c", third), ("b", third), ("a", third)]:
        record_call(letter * length)
    for _ in range(2):
        record_call("d" * MAX_CACHED_CHARACTERS)
    assert "".join(computed) == "abcadd"
