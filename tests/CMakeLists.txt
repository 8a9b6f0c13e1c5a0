add_executable(ending_program e2e/ending_program.cc)
target_link_libraries(ending_program PRIVATE summaryd::runtime)
