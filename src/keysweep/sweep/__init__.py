"""The course of every call, from its arguments to its result. Start with driver.py.

| file | what it owns |
|---|---|
| spec.py | what was asked |
| driver.py | the order of the steps |
| operation.py, change.py | the work in one database: of any call, and of one that changes keys |
| databases.py, several.py | finding the databases; working through them, and adding them up |
| lists.py, missing_keys.py, backups.py | loading a source, and refusing a wrong one |
| plan_file.py, planning.py | a plan's file; holding a run to it |
| verdict.py | the status. Pure |
| journal.py | the record, the metrics and the log |
"""
