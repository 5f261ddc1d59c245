# The extension of the Python package. pip builds it through pyproject.toml, and installs the
# component `python`. Any other build lays the package out in its folder `python`, if it finds the
# headers of Python 3.11 or later.
find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND AND SKBUILD)
    message(FATAL_ERROR " Weft needs Python's headers (Debian's name): python3-dev")
elseif(NOT Python_FOUND)
    return()
endif()

file(GLOB sources CONFIGURE_DEPENDS python/ext/*.c)
add_library(weft_python MODULE EXCLUDE_FROM_ALL ${sources})
target_compile_definitions(weft_python PRIVATE Py_LIMITED_API=0x030B0000)
target_compile_options(weft_python PRIVATE -fvisibility=hidden)
target_link_libraries(weft_python PRIVATE weft Python::Module Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(weft_python PROPERTIES PREFIX "" OUTPUT_NAME _core SUFFIX .abi3.so
                      LIBRARY_OUTPUT_DIRECTORY python/weft INSTALL_RPATH $ORIGIN/lib)
add_dependencies(weft_python weft_tool)

if(NOT SKBUILD)
    file(GLOB sources CONFIGURE_DEPENDS python/weft/*.py)
    file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/python/weft)
    foreach(source ${sources} ${PROJECT_BINARY_DIR}/bin)
        cmake_path(GET source FILENAME name)
        file(CREATE_LINK ${source} ${PROJECT_BINARY_DIR}/python/weft/${name} SYMBOLIC)
    endforeach()
    return()
endif()

install(TARGETS weft_python DESTINATION . COMPONENT python)
install(TARGETS weft_tool DESTINATION bin COMPONENT python)
# A wheel holds no links, so the library is there once, under the name that the loader asks for.
install(PROGRAMS $<TARGET_FILE:weft> DESTINATION lib RENAME libweft.so.${PROJECT_VERSION_MAJOR}
        COMPONENT python)
