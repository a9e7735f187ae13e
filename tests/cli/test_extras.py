import json

import pytest

from pairspace.runtime.extras import MissingExtra, import_extra

GIT = {"url": "https://example.org/pairspace.git", "vcs_info": {"vcs": "git", "commit_id": "abc123"}}


@pytest.mark.parametrize(
    ("origin", "advice"),
    [
        (GIT, "Run: pip install 'pairspace[hub] @ git+https://example.org/pairspace.git@abc123'"),
        (GIT | {"url": "file:///a"}, "Run: pip install 'pairspace[hub] @ git+file://localhost/a@abc123'"),
        ({"url": "file:///a.whl", "archive_info": {}}, "Run: pip install 'pairspace[hub] @ file:///a.whl'"),
        ({"url": "file:///clone", "dir_info": {}}, 'In your clone of pairspace, run: pip install ".[hub]"'),
    ],
)
def test_a_missing_extra_is_installed_from_where_pairspace_came(tmp_path, monkeypatch, origin, advice):
    installed = tmp_path / "pairspace-1.dist-info"
    installed.mkdir()
    (installed / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MissingExtra) as caught:
        import_extra("no_such_library", "hub", "This")
    assert str(caught.value) == f"This needs no_such_library, which is not installed. {advice}"
