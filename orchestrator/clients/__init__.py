"""One typed client for each role. A role's class is imported only in its workers."""
