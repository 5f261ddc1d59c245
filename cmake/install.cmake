# What `make install` puts under the prefix. Nothing installed names the prefix, so it can move.
include(CMakePackageConfigHelpers)

set(CMAKE_INSTALL_LIBDIR lib CACHE PATH "Where libraries go, under the prefix")
include(GNUInstallDirs)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Weft)
file(RELATIVE_PATH library_from_tool /${CMAKE_INSTALL_BINDIR} /${CMAKE_INSTALL_LIBDIR})
file(RELATIVE_PATH prefix_from_pc /${CMAKE_INSTALL_LIBDIR}/pkgconfig /.)
string(REGEX REPLACE "/\\.?$" "" prefix_from_pc ${prefix_from_pc})

install(DIRECTORY include/weft TYPE INCLUDE)
install(TARGETS weft EXPORT Weft INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS weft_static)
if(TARGET weft_tool)
    set_target_properties(weft_tool PROPERTIES INSTALL_RPATH $ORIGIN/${library_from_tool})
    install(TARGETS weft_tool)
endif()

install(EXPORT Weft NAMESPACE Weft:: FILE WeftConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(WeftConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/WeftConfigVersion.cmake DESTINATION ${package_folder})

configure_file(cmake/weft.pc.in weft.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/weft.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
