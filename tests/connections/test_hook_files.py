"""Files by path and by URL, and commands."""

import os
import shutil

import pytest

from tinyflow import DAG, FileSensor, FileTransferOperator, ObjectStoragePath, SubprocessHook, task


@pytest.fixture(params=["", "file://", "memory://"])
def folder(request, home):
    (made := ObjectStoragePath(f"{request.param}{home.path}/data [1]")).mkdir(parents=True)
    return made


def test_naming_a_path_needs_no_driver_and_no_connection(home):
    path = ObjectStoragePath("s3://absent@bucket/in/") / "day.csv"
    assert (path.conn_id, path.bucket, path.key, path.stem) == ("absent", "bucket", "in/day.csv", "day")
    assert str(path.with_suffix(".json")) == "s3://absent@bucket/in/day.json"
    with pytest.raises(TypeError, match="not on this machine"):
        os.fspath(path)


def test_reading_writing_and_listing(folder):
    (folder / "sub").mkdir()
    (file := folder / "sub" / "é *.txt").write_text("héllo")
    file.touch()
    assert (file.read_text(), file.stat().st_size, file.is_file()) == ("héllo", 6, True)
    assert list(folder.iterdir()) == [folder / "sub"]
    assert list(folder.rglob("*.txt")) == [file]
    folder.rmdir(recursive=True)
    assert not file.exists()


def test_removing_a_link_to_a_folder_leaves_that_folder(home):
    kept = home.write("real/kept.txt", "kept")
    (home.path / "link").symlink_to(kept.parent)
    ObjectStoragePath(home.path / "link").rmdir(recursive=True)
    assert kept.exists()
    assert not (home.path / "link").exists()


def test_a_suffix_needs_its_dot(home):
    with pytest.raises(ValueError, match="no dot"):
        ObjectStoragePath("day.csv").with_suffix("json")


def test_false_in_a_uri_is_false_to_the_file_system(home, monkeypatch):
    monkeypatch.setenv("TINYFLOW_CONN_STORE", "fs://?use_listings_cache=false")
    assert ObjectStoragePath("memory://store@folder").fs.dircache.use_listings_cache is False


def test_moving_between_stores(folder, home):
    home.write("tree/a/[b].txt", "b")
    ObjectStoragePath(home.path / "tree").move(folder / "tree", recursive=True)
    assert (folder / "tree/a/[b].txt").read_text() == "b"
    assert not (home.path / "tree").exists()


def test_a_move_onto_itself_loses_nothing(folder):
    (file := folder / "only").write_text("x")
    with pytest.raises(shutil.SameFileError):
        file.move(folder)
    with pytest.raises(ValueError, match="into itself"):
        folder.move(folder / "inner", recursive=True)
    assert file.read_text() == "x"


def test_the_operator_and_sensor_in_a_scheduled_dag(home):
    home.write("in/2024-01-01.csv", "rows")
    home.env["TINYFLOW_CONN_LANDING"] = f"fs://?path=file://{home.path}/in"
    home.write(
        "dags/files.py",
        """
        from datetime import datetime
        from airflow.io.path import ObjectStoragePath
        from tinyflow import DAG, FileSensor, FileTransferOperator, task

        base = ObjectStoragePath("file://" + __file__).parent.parent
        with DAG("files", schedule="@once", start_date=datetime(2024, 1, 1)):
            wait = FileSensor(task_id="wait", fs_conn_id="landing", filepath="{{ ds }}.*", deferrable=True)
            copy = FileTransferOperator(task_id="copy", src=base / "in/{{ ds }}.csv", dst=f"{base}/out/")
            name = task(lambda path: path, task_id="name")(base / "out/{{ ds }}.csv")
            wait >> copy >> task(lambda path: path.read_text(), task_id="read")(name)
        """,
    )
    home.cli("scheduler", "--until-idle")
    assert home.engine().runs("files")[0].result("read") == "rows"


def test_a_transfer_replaces_a_file_only_if_told_to(home):
    source, target = home.write("new", "new"), home.write("old", "old")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        FileTransferOperator(task_id="t", src=source, dst=target).execute({})
    target.chmod(0o600)
    FileTransferOperator(task_id="t", src=source, dst=target, overwrite=True).execute({})
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)


def test_the_sensor_takes_a_url(home):
    sensor = FileSensor(task_id="wait", filepath=f"memory://{home.path}/*.csv")
    assert not sensor.poke({})
    ObjectStoragePath(f"memory://{home.path}/a.csv").touch()
    assert sensor.poke({})


def test_a_subprocess_gives_its_status_and_last_line(home):
    with DAG("process") as dag:
        task(lambda: list(SubprocessHook().run_command(["sh", "-c", "echo one; echo two; exit 3"])), task_id="t")()
    run = dag.run()
    assert run.result("t") == [3, "two"]
    assert "one" in run.log("t")
