from topwork.service.cli import run

run()
